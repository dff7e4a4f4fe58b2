# Writes subgroups_reference.json: Rscript subgroups_reference.R FOLDER_OF_REAL_TRIALS
# It needs survival and jsonlite. None of the data are stored, only R's answers.
library(survival)
folder <- commandArgs(TRUE)[1]
read <- function(file) read.csv(file, na.strings = "")
tight <- glm.control(1e-10, 50)

# `fit` gives the treatment's estimate and standard error, and `test` the interaction's chi-squared.
subgroups <- function(d, groups, fit, test) {
  estimates <- list(overall = c(fit(d), nrow(d)))
  tests <- setNames(list(), character())
  for (name in names(groups)) {
    known <- transform(d, g = factor(groups[[name]]))[!is.na(groups[[name]]), ]
    for (level in levels(known$g)) {
      own <- known[known$g == level, ]
      estimates[[sprintf("%s[%s]", name, level)]] <- c(fit(own), nrow(own))
    }
    tests[[name]] <- test(known)
  }
  list(estimates = lapply(estimates, unname), tests = tests)
}

ist <- do.call(rbind, lapply(Sys.glob(file.path(folder, "ist", "*.csv")), read))
ist <- transform(ist[ist$OCCODE %in% 1:4, ], y = as.numeric(OCCODE <= 2), w = as.numeric(RXASP == "Y"))
of_ist <- with(ist, list(SEX = SEX, RATRIAL = RATRIAL,
  AGE = cut(AGE, c(0, 65, 80, Inf), c("<65", "65 to <80", ">=80"), right = FALSE)))
logistic <- function(d) coef(summary(glm(y ~ w + COUNTRY, binomial, d, control = tight)))["w", 1:2]
# The null model has no term that countries share, so each is fitted by itself.
rao <- function(d) {
  parts <- lapply(split(d, d$COUNTRY), function(own) {
    design <- cbind(model.matrix(~ g, own), own$w)
    null <- glm.fit(design, own$y, family = binomial(), control = tight)
    added <- model.matrix(~ g, own)[, -1, drop = FALSE] * own$w
    weights <- sqrt(null$fitted * (1 - null$fitted))
    beyond <- qr.resid(qr(design * weights), added * weights)
    cbind(crossprod(added, own$y - null$fitted), crossprod(beyond))
  })
  total <- Reduce(`+`, parts)
  drop(total[, 1] %*% solve(total[, -1], total[, 1]))
}

colon <- read(file.path(folder, "colon", "colon.csv"))
colon <- transform(colon[colon$rx != "Lev", ], w = as.numeric(rx != "Obs"))
of_colon <- with(colon, list(sex = sex, differ = differ,
  age = cut(age, c(0, 60, Inf), c("<60", ">=60"), right = FALSE)))
cox <- function(d) coef(summary(coxph(Surv(death_days, died) ~ w, d)))[1, c(1, 3)]
cox_score <- function(d) {
  null <- coxph(Surv(death_days, died) ~ w + strata(g), d)
  by_level <- model.matrix(~ g - 1, d) * d$w
  coxph(Surv(death_days, died) ~ by_level + strata(g), d, init = rep(coef(null), nlevels(d$g)))$score
}
hc3 <- function(d) {
  fit <- lm(died ~ w, d)
  influence <- model.matrix(fit) %*% summary(fit)$cov.unscaled[, 2]
  c(coef(fit)[2], sqrt(sum((influence * resid(fit) / (1 - hatvalues(fit)))^2)))
}

jsonlite::write_json(list(
  ist = suppressWarnings(subgroups(ist, of_ist, logistic, rao)),
  colon = subgroups(colon, of_colon, cox, cox_score),
  colon_difference = subgroups(colon, of_colon, hc3, function(d) NULL)
), "subgroups_reference.json", auto_unbox = TRUE, digits = 9)
