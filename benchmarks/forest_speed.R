# Times grf on one folder written by forest_speed.py, and prints CPU seconds.
# Usage: Rscript forest_speed.R FOLDER TREES    Needs r-grf (conda-forge).
suppressMessages(library(grf))
folder <- commandArgs(TRUE)[1]
trees <- as.integer(commandArgs(TRUE)[2])
read <- function(name) unname(as.matrix(read.csv(file.path(folder, name), header = FALSE)))
rows <- read("rows.csv")
profiles <- read("profiles.csv")

cpu <- system.time({
  forest <- causal_forest(rows[, -(1:2)], rows[, 1], rows[, 2],
                          num.trees = trees, num.threads = 1, seed = 1)
  result <- predict(forest, profiles, estimate.variance = TRUE, num.threads = 1)
})
write.table(result[c("predictions", "variance.estimates")], file.path(folder, "grf.csv"),
            sep = ",", row.names = FALSE, col.names = FALSE)
cat(cpu[[1]] + cpu[[2]])
