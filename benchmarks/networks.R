# netmeta on a table with a row per arm, for networks.py. Usage: Rscript networks.R ARMS.csv
# It prints the CPU seconds of the fit by REML, and of the fit with what a report needs; and tau2.
suppressMessages(library(netmeta))
arms <- read.csv(commandArgs(TRUE)[1])
cpu <- function(work) sum(system.time(work)[c("user.self", "sys.self")])
fit <- cpu(net <- netmeta(pairwise(arm, event = events, n = n, studlab = study, data = arms, sm = "OR"),
                          method.tau = "REML"))
rest <- cpu({netsplit(net); netrank(net); netleague(net)})
cat(fit, fit + rest, net$tau2)
