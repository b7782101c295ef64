"""The driver process of `fogward serve`: configuration, enrolment, bundles and actor start-up."""
