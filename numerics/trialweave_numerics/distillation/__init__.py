"""A fitted learner memorises its rows. What leaves a site is a small model distilled from it."""
