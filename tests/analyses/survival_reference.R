# Rscript survival_reference.R DATA > survival_reference.json
# DATA holds the public trials. "worked" is the synthetic trial of test_curves.py.
library(survival)
library(cmprsk)
data <- commandArgs(TRUE)[1]
read <- function(...) read.csv(file.path(data, ...))

# Each study has `trial`, `arm` (1 or 0), `time`, and `cause` (1, 2 for a competing event, or 0).
i <- 1:400
arm <- as.integer(i %% 5 < 2)
worked <- data.frame(trial = 1, arm, time = 1 + (i * i * 7) %% 53 %/% (3 - arm) + i %% 4,
                     cause = c(1, 0, 1, 2, 1, 1, 0)[1 + i %% 7])
colon <- with(subset(read("colon", "colon.csv"), rx != "Lev"), data.frame(
  trial = 1, arm = as.integer(rx != "Obs"), time = recurrence_days,
  cause = match(first_event, c("recurrence", "death"), 0)))
actg175 <- with(subset(read("actg175", "actg175.csv"), arms < 2),
                data.frame(trial = 1, arm = arms, time = days, cause = cens))
files <- dir(file.path(data, "colorectal"), full.names = TRUE)
colorectal <- with(do.call(rbind, lapply(files, read.csv)),
                   data.frame(trial = TRIAL, arm = TREAT, time = surv, cause = SURVIND))

of_arm <- function(d, times) {
  fit <- summary(survfit(Surv(time, cause > 0) ~ 1, d), times, extend = TRUE)
  found <- list(at_risk = fit$n.risk, survival = fit$surv, survival_se = fit$std.err)
  if (!any(d$cause == 2)) return(found)
  states <- summary(survfit(Surv(time, factor(cause, 0:2)) ~ 1, d), times)
  gray <- timepoints(cuminc(d$time, d$cause), times)$est
  c(found, list(incidence = gray[1, ], incidence_se = states$std.err[, 2],
                competing = gray[2, ], competing_se = states$std.err[, 3]))
}

# By time, the chance of being followed to it. Events come before censoring at the same time.
followed <- function(d, times) {
  fit <- survfit(Surv(time - 1e-6 * (cause > 0), cause == 0) ~ 1, d, timefix = FALSE)
  summary(fit, times - 1e-9, extend = TRUE)$surv
}

# The trials' own curves, pooled as docs/survival.md says. The standard error is that of their
# plain weighted mean, which is similar.
averaged <- function(d, side, times) {
  trials <- split(d, d$trial)
  if (length(trials) == 1) return(of_arm(d[d$arm == side, ], times))
  w <- sapply(trials, function(t) sum(t$arm) * mean(1 - t$arm))
  own <- lapply(trials, function(t) of_arm(t[t$arm == side, ], times))
  across <- function(name) sapply(own, function(each) replace(each[[name]], is.nan(each[[name]]), 0))
  mass <- sapply(trials, function(t) {
    arms <- split(t, t$arm)
    free <- sapply(arms, function(a) of_arm(a, times)$survival)
    kept <- sapply(arms, followed, times)
    others <- 1 - free * (1 - kept) / pmax(free, apply(free, 1, max) / 3, 1e-300)
    pmin(kept[, side + 1], apply(others, 1, min))
  }) %*% diag(w)
  before <- rbind(1, head(across("survival"), -1))
  list(at_risk = rowSums(across("at_risk")),
       survival = cumprod(rowSums(mass * across("survival")) / rowSums(mass * before)),
       survival_se = sqrt(across("survival_se")^2 %*% w^2) / sum(w))
}

of_study <- function(d, times) {
  d$event <- as.integer(d$cause == 1)
  whole <- coxph(Surv(time, event) ~ arm + strata(trial), d)
  pieces <- survSplit(Surv(time, event) ~ ., d, cut = times, episode = "period", zero = -1)
  fit <- coxph(Surv(tstart, time, event) ~ arm:factor(period) + strata(trial), pieces,
               control = coxph.control(eps = 1e-11, timefix = FALSE))
  list(times = times, control = averaged(d, 0, times), treated = averaged(d, 1, times),
       overall = c(coef(whole), sqrt(vcov(whole))),
       periods = coef(fit), periods_se = sqrt(diag(vcov(fit))))
}

json <- function(x) {
  if (!is.list(x)) return(paste0("[", paste(sprintf("%.10g", x), collapse = ", "), "]"))
  paste0("{\n", paste0('"', names(x), '": ', sapply(x, json), collapse = ",\n"), "\n}")
}
writeLines(json(list(
  worked = of_study(worked, c(5, 10, 15)), colon = of_study(colon, c(365, 730, 1095)),
  actg175 = of_study(actg175, c(365, 600, 800)), colorectal = of_study(colorectal, c(0.5, 1, 2)))))
