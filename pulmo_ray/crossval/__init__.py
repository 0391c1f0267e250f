"""Cross-validation: from a cohort and its bags to out-of-fold predictions, selection and baselines."""
