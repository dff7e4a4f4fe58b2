"""What the names and values in trials' files usually mean."""

import re
from collections.abc import Iterable

from trialweave_tables.cells import fold


def words_of(text: str) -> str:
    """Lower-case words and numbers with spaces between: TrtGroup_01 is "trt group 01"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)
    return " ".join(re.findall(r"[^\W\d_]+|\d+", fold(spaced)))


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"\b({'|'.join(words.split())})\b")


def _whole(words: str) -> re.Pattern[str]:
    """The whole value, after any number that keeps the values in order, as in 0_no."""
    return re.compile(rf"^(\d+ )?({words})$")


def says(pattern: re.Pattern[str], labels: Iterable[str]) -> bool:
    return any(pattern.search(words_of(label) or label) for label in labels)


# Names of columns
TREATMENT = _any_word(
    r"treat\w* trt\w* tx rx\w* arm\w* drug alloc\w* rand\w* interv\w* assign\w* therapy"
)
PERHAPS_TREATMENT = _any_word(r"group grp condition expos\w* ^[awzt]$")
OUTCOME = _any_word(r"outcome\w* endpoint primary ^y$ aval")
PERHAPS_OUTCOME = _any_word(
    r"event death died dead mortality respon\w* remission relapse\w* recover\w* cured? success "
    r"change chg improve\w* result post\w* final follow\w* fu after (week|wk|month)\s\d+ "
    r"(pasi|easi|acr|asas)\s\d\d+"
)
COUNT = _any_word(
    r"count episodes exac\w* relapses seizures falls attacks \w*admissions hospitali[sz]ations "
    r"infections bleeds lesions (n|num|number)(\sof)?\sevents"
)
SCALE = _any_word(r"mrs m\srs rankin gose?")
EXPOSURE = _any_word(r"expos\w* at\srisk pyrs? py pyears offset")
TIME = _any_word(r"\w*time days months years aval os pfs dfs surv\w* duration tte follow\w* fu")
VISIT = _any_word("visit day d week wk w month")
STATUS = _any_word(r"status event death died dead")
TIME_ENDING = re.compile(r"(time|days|weeks|months|years|yrs|mos)$")
STATUS_ENDING = re.compile(r"(ind(icator)?|stat(us)?|ev(ent|t)?|flag|fl|cens\w*|cnsr)$")
CENSORED = _any_word(r"cnsr cens\w*")
AGE_OR_SEX = _any_word("age sex gender female male")
BASELINE = _any_word(
    r"age sex gender female male race ethnic\w* black hisp\w* educ\w* marr\w* bmi\w* weight\w* "
    r"height\w* smok\w* diabet\w* stage severity risk base\w* bl pre prior history since "
    r"^x\s\d+$"
)
ID = _any_word(r"id\w? \w*subjid \w*(pat|patient|record)id seqn mrn name initials email phone")
ROW_NUMBER = re.compile(r"(id|\bno|nr|num|number|subject|patient|^column 1|^unnamed 0)$")
PLACE = _any_word(r"site\w* cent(re|er)\w* hosp\w* clinic school\w* country study\w* trial")

# Values
CONTROL = _any_word(
    r"placebo pbo control ctrl usual standard soc regular sham comparator untreated wait\w* tau"
)
NOT_AN_ARM = _any_word(r"screen\w* not\s(assigned|randomi[sz]ed)")
NO = _whole("0|n|no|none|false|alive|censored|absent|negative|unchecked|no event|survived")
YES = _whole("1|y|yes|true|checked")
UNKNOWN = _whole(
    r"unk|unknown|not (known|done|recorded|reported|available)|missing|refused|don t know|na na"
    r"|nk|nd|\?+|-+"
)
MISSING_NUMBERS = frozenset({-999, -99, -9, -1, 9, 77, 88, 98, 99, 888, 999, 9999})
SHORT_FOR = {"f": "female", "m": "male", "y": "yes", "n": "no"}
