# The values in test_whole_numbers.py. Usage: Rscript whole_numbers_reference.R [FOLDER OF REAL TRIALS]
suppressMessages({library(MASS); library(metafor)})
show <- function(name, fit, term = "arm")
  cat(name, sprintf("%.8f", summary(fit)$coefficients[term, 1:2]), "\n")
levels_fit <- function(formula, rows) polr(formula, rows, Hess = TRUE, control = list(reltol = 1e-14))
counts_fit <- function(formula, rows) glm.nb(formula, rows, control = glm.control(1e-12, 100))

# Synthetic people, by arithmetic that Python repeats exactly.
i <- 1:600
uniform <- function(step) (i * i * step) %% 1009 / 1009 + 0.5 / 1009
d <- data.frame(arm = i %% 2, trial = i %% 3, x = qnorm(uniform(37)), time = 0.2 + uniform(91))
linear <- 0.5 * d$arm + 0.6 * d$x + 0.3 * d$arm * d$x + 0.4 * d$trial
d$level <- findInterval(linear + qlogis(uniform(211)), c(-1, 0.5, 1.2, 3))
d$events <- qnbinom(uniform(211), size = 2, mu = d$time * exp(linear / 2))
show("levels", levels_fit(factor(level) ~ arm + x, d))
show("levels by x", levels_fit(factor(level) ~ arm * x, d), "arm:x")
show("counts", counts_fit(events ~ arm + x + offset(log(time)), d))
show("counts by x", counts_fit(events ~ arm * x + offset(log(time)), d), "arm:x")
show("counts in strata", counts_fit(events ~ arm + x + factor(trial) + offset(log(time)), d))
show("cut at 2", glm(level >= 2 ~ arm, binomial, d, control = glm.control(1e-12)))
cut <- mantelhaen.test(table(d$arm, d$level >= 2, d$trial))
cat("stratified cut", log(cut$estimate), diff(log(cut$conf.int)) / 2 / qnorm(0.975), "\n")
rates <- rma(measure = "IRR", x1i = c(30, 0, 112), t1i = c(100, 12, 310), x2i = c(45, 4, 160),
             t2i = c(98, 11.5, 300), method = "FE")
cat("published rates", sprintf("%.8f", c(rates$b, rates$se)), "\n")

if (!is.na(folder <- commandArgs(TRUE)[1])) {
  d <- transform(read.csv(file.path(folder, "rhdnase/rhdnase.csv")), arm = trt)
  show("rhdnase", counts_fit(episodes ~ arm + fev + offset(log(days)), d))
  show("rhdnase by centre", glm.nb(episodes ~ arm + fev + factor(inst) + offset(log(days)), d))
  countries <- lapply(Sys.glob(file.path(folder, "ist/*.csv")), function(file)
    transform(subset(read.csv(file), OCCODE %in% 1:4), arm = 1 * (RXASP == "Y")))
  show("ist", levels_fit(factor(OCCODE) ~ arm, do.call(rbind, countries)))
  own <- do.call(rbind, lapply(countries, function(rows) {
    ranges <- sapply(split(rows$OCCODE, rows$arm), range)
    # Where the arms do not overlap, there is no finite estimate.
    if (NCOL(ranges) < 2 || max(ranges[1, ]) >= min(ranges[2, ])) return(NULL)
    two <- length(unique(rows$OCCODE)) == 2
    fit <- if (two) glm(factor(OCCODE) ~ arm, binomial, rows) else levels_fit(factor(OCCODE) ~ arm, rows)
    summary(fit)$coefficients["arm", 1:2]
  }))
  pooled <- rma(own[, 1], sei = own[, 2], control = list(threshold = 1e-12))
  cat("ist by country", sprintf("%.8f", c(pooled$b, pooled$se)), nrow(own), "\n")
}
