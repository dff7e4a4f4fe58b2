# lme4 on the pooled rows, for meta_lme4.py. Usage: Rscript meta_lme4.R ROWS.csv FORMULA FAMILY
suppressMessages(library(lme4))
arguments <- commandArgs(trailingOnly = TRUE)
rows <- read.csv(arguments[1])
rows$Wx <- rows$W * rows$x
formula <- as.formula(arguments[2])
if (arguments[3] == "gaussian") {
  seconds <- replicate(11, system.time(suppressMessages(lmer(formula, rows)))[["user.self"]])
  cat(median(seconds))
} else {
  tight <- glmerControl("bobyqa", calc.derivs = FALSE)
  fit <- suppressMessages(glmer(formula, rows, binomial, control = tight))
  variances <- as.data.frame(VarCorr(fit))
  errors <- sqrt(diag(as.matrix(suppressWarnings(vcov(fit)))))
  cat(fixef(fit)[["W"]], errors[["W"]], variances$sdcor[variances$var1 == "W"])
}
