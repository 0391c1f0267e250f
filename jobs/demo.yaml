# The study of `pulmo demo`, which generates these cohorts when it is run from the project's root.
note: The cohorts are generated. Their scores show that the pipeline works, and nothing about patients.
out: ../pulmo-demo
cohorts:
  development: {slides: ../pulmo-demo/cohort/slides, labels: ../pulmo-demo/cohort/labels.csv}
  hospital_b: {slides: ../pulmo-demo/external/slides, labels: ../pulmo-demo/external/labels.csv}
encoders: [resnet50]
tasks:
  mutation: {target: mutation, by: [site], covariates: [age]}  # A faint signal.
  pattern: {target: pattern}  # An easy one.
