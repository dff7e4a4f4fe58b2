# Writes the synthetic files beside it, with base R: Rscript make.R
# The classes of tibble, haven and bit64 are set by hand, as those packages store them.
rows <- data.frame(
  x = c(0, 1.5, NA, NaN),
  n = c(1L, NA, 3L, 4L),
  flag = c(TRUE, FALSE, NA, TRUE),
  town = c("Z\u00fcrich", "None", NA, "\u0141\u00f3d\u017a"),
  arm = factor(c("1", "0", NA, "1"), levels = c("1", "0")),
  stage = ordered(c("II", "I", "III", NA)),
  start = as.Date(c("2024-03-01", "1959-12-31", NA, "2024-01-01")),
  end = as.POSIXct(c("2024-04-01", "1960-01-01", "2024-01-01", NA), tz = "Asia/Tokyo"),
  days = as.difftime(c(31, 1, NA, 0), units = "days"),
  weeks = as.difftime(c(1, 2, 3, 4), units = "weeks")
)
rows$age <- structure(
  c(61, -1, 999, 47), labels = c("Don't know" = -1), na_values = 999,
  class = c("haven_labelled_spss", "haven_labelled", "vctrs_vctr", "double")
)
rows$sex <- structure(
  c(1, 2, 2, NA), labels = c(Male = 1, Female = 2), class = c("haven_labelled", "vctrs_vctr", "double")
)
rows$answer <- structure(
  c("y", "n", NA, "y"), labels = c(Yes = "y", No = "n"), class = c("haven_labelled", "character")
)
rows$long <- structure(c(5e-324, 1e-323, 1.5e-323, -0), class = "integer64")
rows$whole <- structure(c(19783L, NA, 0L, 1L), class = c("IDate", "Date"))
saveRDS(rows, "frame.rds")
saveRDS(structure(rows, class = c("tbl_df", "tbl", "data.frame")), "tibble.rds", version = 2, compress = "xz")
visits <- data.frame(visit = 1:2, score = c(5, 7))
seed <- 1
twice <- function(x) 2 * x
fit <- lm(score ~ 1, visits)
save(rows, visits, seed, twice, fit, file = "workspace.RData")
saveRDS(list(a = 1:3), "list.rds")
