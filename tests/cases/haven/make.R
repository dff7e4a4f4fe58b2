# Writes the synthetic files beside it, with haven 2.5: Rscript make.R
# pyreadstat cannot write .sas7bdat, and these show that another program's special values are read.
library(haven)
rows <- function(tag) data.frame(
  x = c(0, 1.5, NA, tagged_na(tag)),
  town = c("Zürich", "None", "F", ""),
  day = as.Date(c("2024-03-01", "1959-12-31", NA, "1960-01-01"))
)
write_sas(rows("A"), "site.sas7bdat")
write_xpt(rows("A"), "version5.xpt", version = 5)
write_xpt(rows("A"), "version8.xpt", version = 8)
stata <- rows("a")
stata$sex <- labelled(c(1, 2, tagged_na("z"), 1), c(Male = 1, Female = 2, Refused = tagged_na("z")))
write_dta(stata, "site.dta")
