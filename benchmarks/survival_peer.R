# grf's causal survival forest on pooled rows, for survival_accuracy.py. Prints mse,cpu_seconds.
# Usage: Rscript survival_peer.R FOLDER HORIZON MEASURE
suppressMessages(library(grf))
given <- commandArgs(TRUE)
rows <- read.csv(file.path(given[1], "rows.csv"))
profiles <- read.csv(file.path(given[1], "profiles.csv"))
horizon <- as.numeric(given[2])
encoded <- function(frame) model.matrix(~ . - 1, frame[setdiff(names(profiles), "truth")])
cpu <- system.time({
  # A grid of times, as grf's manual advises, is much quicker than its default of every event's.
  fit <- causal_survival_forest(
    encoded(rows), rows$time, rows$arm, rows$died, W.hat = 0.5, horizon = horizon,
    target = if (given[3] == "survival-difference") "survival.probability" else "RMST",
    failure.times = seq(0, max(rows$time), length.out = 102), num.threads = 1, seed = 1
  )
  effects <- predict(fit, encoded(profiles), num.threads = 1)$predictions
})
cat(sprintf("%.6g,%.1f\n", mean((effects - profiles$truth)^2), cpu[[1]] + cpu[[2]]))
