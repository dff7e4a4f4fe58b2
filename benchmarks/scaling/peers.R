# One peer on the pooled rows, in a cell's folder. Usage: Rscript peers.R JOB PACKAGE
job <- commandArgs(TRUE)[1]
package <- commandArgs(TRUE)[2]
suppressMessages(library(package, character.only = TRUE))
rows <- read.csv("../pooled.csv", stringsAsFactors = TRUE)
published <- read.csv("published.csv")
covariates <- grep("^x", names(rows), value = TRUE)
binary <- grepl("binary", job)
family <- if (binary) binomial else gaussian
model <- function(...) reformulate(c("arm", covariates, ...), if (binary) "event" else "y")
moderated <- "arm:(x0 + x1 + x3)"
x <- model.matrix(reformulate(c(covariates, if (job == "cate") "site")), rows)[, -1]
new <- head(x, 1000)

# Like trialweave, the regressions fit one model without the moderators and one with them.
peers <- list(
  metafor = function() {
    if (job == "aggregate") {
      rma(estimate, sei = se, data = published, test = "adhoc")
      return(rma(estimate, sei = se, mods = ~year, data = published, test = "adhoc"))
    }
    for (formula in c(model(), model(moderated))) {
      fits <- lapply(split(rows, rows$site), function(trial) glm(formula, family, trial))
      estimates <- sapply(fits, coef)
      variances <- sapply(fits, function(fit) diag(vcov(fit)))
      for (term in grep("^arm", rownames(estimates), value = TRUE)) {
        rma(estimates[term, ], variances[term, ], test = "adhoc")
      }
    }
  },
  lme4 = function() {
    slopes <- "(0 + arm:x0 + arm:x1 + arm:as.numeric(x3 == 'yes') || site)"
    random <- c("site", "(0 + arm | site)")
    for (formula in c(model(random), model(random, moderated, slopes))) {
      if (binary) glmer(formula, rows, binomial) else lmer(formula, rows)
    }
  },
  grf = function() {
    fit <- causal_forest(x, rows$y, rows$arm, W.hat = 0.5, num.threads = 1, seed = 1)
    predict(fit, new, estimate.variance = TRUE, num.threads = 1)
  },
  dbarts = function() {
    both <- rbind(cbind(new, arm = 1), cbind(new, arm = 0))
    bart(cbind(x, arm = rows$arm), rows$y, both, keeptrainfits = FALSE, verbose = FALSE)
  }
)
took <- system.time(suppressMessages(peers[[package]]()))
cat(sprintf('\n{"wall": %f, "cpu": %f}\n', took[[3]], took[[1]] + took[[2]]))
