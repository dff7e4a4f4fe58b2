# nlme's mixed model for repeated measures: Rscript repeated_measures.R ROWS.csv TERMS [FITS]
# Prints the least CPU seconds of a fit, and then each coefficient with its standard error.
library(nlme)
arguments <- commandArgs(trailingOnly = TRUE)
rows <- read.csv(arguments[1], stringsAsFactors = TRUE)
rows <- rows[order(rows$id, rows$time), ]
rows$visit <- factor(rows$time)
model <- as.formula(paste("y ~ 0 + visit + visit:(", arguments[2], ")"))
seconds <- Inf
for (repetition in seq_len(if (length(arguments) > 2) as.integer(arguments[3]) else 1)) {
  taken <- system.time(
    fit <- gls(model, rows, corSymm(form = ~ time | id), varIdent(form = ~ 1 | visit))
  )
  seconds <- min(seconds, taken[["user.self"]] + taken[["sys.self"]])
}
cat(seconds, "\n")
write.table(cbind(coef(fit), sqrt(diag(vcov(fit)))), quote = FALSE, col.names = FALSE)
