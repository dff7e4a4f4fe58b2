# Prints the values stored in tests/analyses/test_meta_options.py: an estimate and its standard error.
library(survival)
library(sandwich)
i <- 1:120
d <- data.frame(group = i %/% 6, arm = (i %/% 6) %% 2, x = round(10 * sin(i * 1.7)) / 5)
d$y <- round(100 * (cos(i * i) + 0.4 * d$arm + 0.3 * d$x + 0.5 * sin(d$group))) / 100
d$event <- as.numeric(d$y > 0.3)
d$time <- 1 + (i * 7) %% 13 + 2 * d$arm
show <- function(name, ...) cat(name, sprintf("%.12g", c(...)), "\n")
effect <- function(name, fit, variance) show(name, coef(fit)["arm"], sqrt(variance(fit)["arm", "arm"]))
clustered <- function(fit) vcovCL(fit, cluster = d$group, type = "HC3")
# vcovCL treats a logistic model's leverage a little differently. This leaves out each cluster
# by one Newton step.
one_step <- function(fit) {
  x <- model.matrix(fit)
  crossprod(t(sapply(unique(d$group), function(group) {
    rest <- d$group != group
    solve(crossprod(x[rest, ], x[rest, ] * fit$weights[rest]), colSums(estfun(fit)[rest, ]))
  })))
}
tight <- glm.control(1e-14)

effect("linear, clustered", lm(y ~ arm + x, d), clustered)
effect("logistic, clustered", glm(event ~ arm + x, binomial, d, control = tight), one_step)
effect("Cox, clustered", coxph(Surv(time, event) ~ arm + x, d, cluster = group), vcov)
effect("risk ratio", glm(event ~ arm + x, poisson, d, control = tight), vcovHC)
effect("risk difference", lm(event ~ arm + x, d), vcovHC)
arms <- summary(survfit(Surv(time, event) ~ arm, d), rmean = 10)$table
show("restricted mean", diff(arms[, "rmean"]), sqrt(sum(arms[, "se(rmean)"]^2)))

curve <- function(x) splines::ns(x, knots = 0, Boundary.knots = c(-1.5, 1.5))
fit <- lm(y ~ arm * curve(x), d)
means <- predict(fit, expand.grid(arm = 0:1, x = c(-2, 0.5)))
p <- anova(lm(y ~ arm + curve(x), d), fit)$`Pr(>F)`[2]
show("spline: effects at -2 and 0.5, and p", means[2] - means[1], means[4] - means[3], p)
