"""Guessing one small secret from all that a site sends, variances and refusals too.

The reader is the only other member of the masked sums, so it reads the site's shares, and it knows
everyone's covariates. It runs the site's own code on each value that the secret could have, with
keys of its own, and learns to tell the answers apart.
"""

import numpy as np
from pydantic import BaseModel
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from audit.recording import asked_again, on_other_rows, recorded_run
from audit.sites import graded, risk
from trialweave_protocol.models import PortableModel

VALUES = 5  # of the secret, each as likely as the others
PROFILES = np.array([[age, bmi, sex] for age in (50, 75) for bmi in (23, 31) for sex in (0, 1)])


def _chosen(among, count, random):
    """Flags for `count` people of those."""
    flags = np.zeros(len(among), dtype=bool)
    flags[random.choice(np.flatnonzero(among), count, replace=False)] = True
    return flags


def events_in_an_arm(frame, value, random):
    treated = frame.arm == 1
    return frame.assign(y=np.where(treated, _chosen(treated, value, random), frame.y))


def events_in_a_cell(frame, value, random):
    """Among ten treated men."""
    treated = frame.arm == 1
    cell = treated & (treated.cumsum() <= 10)
    sex = np.where(treated, np.where(cell, "M", "F"), frame.sex)
    return frame.assign(sex=sex, y=np.where(cell, _chosen(cell, value, random), frame.y))


def people_at_the_top_level(frame, value, random):
    """Of the treated."""
    frame, treated = graded(frame), frame.arm == 1
    others = np.minimum(frame.grade, 3 - treated)
    return frame.assign(grade=np.where(_chosen(treated, value, random), 3, others))


def episodes_in_an_arm(frame, value, random):
    """They are the only treated people above the lowest level, too."""
    frame = events_in_an_arm(frame, value, random)
    return frame.assign(episodes=frame.y, grade=frame.y, days=365)


def people_with_a_level(frame, value, random):
    return frame.assign(sex=np.where(_chosen(frame.arm >= 0, value, random), "M", "F"))


def day_of_a_lone_death(frame, value, random):
    """One of five days running. Others in that arm are followed to the end."""
    treated = frame.arm == 1
    died = treated & (treated.cumsum() == 1)
    days = np.where(treated, np.where(died, 100 + value, 365), frame.days)
    return frame.assign(y=np.where(treated, died, frame.y), days=days)


def figures(answer, place=""):
    """Every number in an answer, by its place."""
    if isinstance(answer, PortableModel):
        effects, variances = answer.effect_and_variance(PROFILES * 1.0)
        named = {f.covariate for term in answer.basis.terms for f in term}
        answer = {"effects": effects, "variances": variances, "has": {str(c): 1 for c in named}}
    if isinstance(answer, BaseModel):
        answer = {name: value for name, value in answer if name != "version"}
    if isinstance(answer, np.ndarray | list | tuple):
        answer = dict(enumerate(answer))
    if isinstance(answer, dict):
        return {
            k: v for key, each in answer.items() for k, v in figures(each, f"{place}/{key}").items()
        }
    if isinstance(answer, int | float):
        return {place: float(answer), f"{place} log": np.log(abs(answer) + 1e-9)}
    return {f"{place} {answer}": 1.0}


def guessed(secret, plan, sites, policy, trials):
    """The share of right guesses, by the best of three learners, and its standard error."""
    random, frame = np.random.default_rng(0), sites["s0"]
    _, asked = recorded_run(plan, sites | {"s0": secret(frame, 2, random)}, policy)
    own = [each for each in asked if each.site == "s0"]
    values, seen = np.arange(trials) % VALUES, []
    for number, value in enumerate(values):
        others = frame.assign(y=(random.random(len(frame)) < risk(frame)) * 1)
        study = on_other_rows(own[0].study, secret(others, value, random), number)
        overviews = [each.overview for each in study.trials[""].values()]
        seen.append(figures([overviews, [asked_again(each, study) for each in own]]))
    table = DictVectorizer(sparse=False).fit_transform(seen)
    learners = (
        ExtraTreesClassifier(100, max_features=0.3, min_samples_leaf=2, random_state=0),
        make_pipeline(StandardScaler(), LogisticRegression(C=0.05, max_iter=300)),
    )
    line = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 3, 13)))
    nearest = cross_val_predict(line, table, values, cv=8).round().clip(0, VALUES - 1)
    scores = [cross_val_score(each, table, values, cv=4).mean() for each in learners]
    right = max(np.mean(nearest == values), *scores)
    return right, np.sqrt(right * (1 - right) / trials)
