# Writes network_reference.json: Rscript network_reference.R FOLDER_OF_REAL_TRIALS
# It needs netmeta, metafor, survival and jsonlite. None of the data are stored, only R's answers.
suppressMessages({library(netmeta); library(metafor); library(survival)})
read <- function(...) read.csv(file.path(commandArgs(TRUE)[1], ...))

# netmeta's own REML can leave out the covariance within a trial of three arms, so it is given
# metafor's tau.
of_netmeta <- function(pairs, reference, tau2 = NULL) {
  net <- netmeta(TE, seTE, treat1, treat2, studlab, data = pairs, tau.preset = if (length(tau2)) sqrt(tau2),
                 reference.group = reference)
  split <- netsplit(net)
  designs <- decomp.design(net, tau.preset = NULL)
  sides <- function(x) data.frame(pair = x$comparison, estimate = x$TE, se = x$seTE)
  list(tau2 = net$tau2, estimate = as.list(net$TE.random[, reference]),
       se = as.list(net$seTE.random[, reference]),
       q = designs$Q.decomp$Q, inconsistency = designs$Q.inc.random$Q,
       p_scores = as.list(netrank(net, small.values = "undesirable")$ranking.random),
       direct = na.omit(sides(split$direct.random)), indirect = na.omit(sides(split$indirect.random)))
}

# A trial is its arms, the later ones' effects against the first, and their covariance.
of_metafor <- function(trials, reference) {
  arms <- setdiff(unique(unlist(lapply(trials, `[[`, "arms"))), reference)
  X <- do.call(rbind, lapply(trials, function(t)
    outer(t$arms[-1], arms, `==`) - outer(rep(t$arms[1], length(t$y)), arms, `==`)))
  y <- unlist(lapply(trials, `[[`, "y"))
  V <- bldiag(lapply(trials, function(t) as.matrix(t$V)))
  study <- rep(seq_along(trials), sapply(trials, function(t) length(t$y)))
  rows <- data.frame(study, row = factor(seq_along(y)))
  fit <- rma.mv(y, V, mods = X, intercept = FALSE, random = ~ row | study, rho = 0.5, data = rows,
                control = list(optimizer = "optim", optmethod = "BFGS", reltol = 1e-14))
  list(tau2 = fit$tau2, estimate = as.list(setNames(c(fit$beta), arms)), se = as.list(setNames(fit$se, arms)))
}

of_counts <- function(arms, events, n) {
  half <- 0.5 * any(events == 0 | events == n)
  odds <- log((events + half) / (n - events + half))
  v <- 1 / (events + half) + 1 / (n - events + half)
  list(arms = arms, y = odds[-1] - odds[1], V = diag(v[-1], length(v) - 1) + v[1])
}

of_model <- function(fit, arms, terms = paste0("arm", arms[-1]))
  list(arms = arms, y = coef(fit)[terms], V = vcov(fit)[terms, terms])

alone <- function(trial) list(tau2 = 0, estimate = as.list(setNames(trial$y, trial$arms[-1])),
                              se = as.list(setNames(sqrt(diag(trial$V)), trial$arms[-1])))

diabetes <- read("networks", "diabetes.csv")
wide <- read("networks", "smoking.csv")
smoking <- pairwise(list(treat1, treat2, treat3), event = list(event1, event2, event3),
                    n = list(n1, n2, n3), studlab = study, data = wide, sm = "OR")
by_study <- lapply(split(diabetes, diabetes$studlab), function(d) {
  if (nrow(d) == 1) return(list(arms = c(d$treat2, d$treat1), y = d$TE, V = d$seTE^2))
  own <- d[d$treat2 == "plac", ]
  shared <- (sum(own$seTE^2) - d$seTE[d$treat2 != "plac"]^2) / 2
  list(arms = c("plac", own$treat1), y = own$TE, V = diag(own$seTE^2 - shared) + shared)
})
by_arm <- lapply(seq_len(nrow(wide)), function(i) {
  cells <- function(name) unlist(wide[i, paste0(name, seq_len(2 + !is.na(wide$n3[i])))])
  of_counts(cells("treat"), cells("event"), cells("n"))
})

colon <- transform(read("colon", "colon.csv"), arm = relevel(factor(rx), "Obs"))
actg <- transform(read("actg175", "actg175.csv"), arm = factor(arms))
order <- c("PBO", "ETN", "IXE_Q2W", "IXE_Q4W", "UST")
sites <- lapply(c("IXORA-S", "UNCOVER-1", "UNCOVER-2", "UNCOVER-3"), function(name)
  transform(read("psoriasis", paste0(name, ".csv")), arm = droplevels(factor(trtc, order))))
exactly <- glm.control(1e-12, 100)
published <- read("psoriasis", "published", "arms.csv")
psoriasis <- c(
  lapply(sites, function(d) of_model(glm(pasi75 ~ arm, binomial, d, control = exactly), levels(d$arm))),
  lapply(split(published, published$studyc), function(d) of_counts(d$trtc, d$pasi75_r, d$pasi75_n)))
by_weight <- lapply(sites, function(d) {
  fit <- glm(pasi75 ~ arm * weight, binomial, d, control = exactly)
  of_model(fit, levels(d$arm), paste0("arm", levels(d$arm)[-1], ":weight"))
})

of_both <- function(pairs, trials, reference) {
  fit <- of_metafor(trials, reference)
  list(reml = of_netmeta(pairs, reference, fit$tau2), dl = of_netmeta(pairs, reference), metafor = fit)
}

answers <- list(
  diabetes = of_both(diabetes, by_study, "plac"),
  smoking = of_both(smoking, by_arm, "A"),
  colon = alone(of_model(coxph(Surv(death_days, died) ~ arm, colon, robust = TRUE), levels(colon$arm))),
  actg175 = alone(of_model(coxph(Surv(days, cens) ~ arm + age, actg, robust = TRUE), levels(actg$arm))),
  psoriasis = of_metafor(psoriasis, "PBO"),
  psoriasis_by_weight = of_metafor(by_weight, "PBO"))
writeLines(jsonlite::toJSON(answers, auto_unbox = TRUE, digits = I(10), dataframe = "values"),
           "network_reference.json")
