# The protocol of MambaMIL + HiLA-MIL: lymph-node metastasis in four classes, 7 aggregators x 4 encoders x 10 folds.
# Unlike the paper, folds are by patient, epochs are chosen on validation rows, and external cohorts get frozen models.
# The tables need slide_id, patient_id, metastasis (negative, ITC, micro, macro) and cancer_type.
out: s3://lab/hila-mil
cohorts:
  development: {slides: s3://lab/nodes/slides, labels: s3://lab/nodes/labels.csv}
  hospital_b: {slides: s3://lab/nodes-b/slides, labels: s3://lab/nodes-b/labels.csv}
encoders: [resnet50, uni, prov-gigapath, virchow]
aggregators: [abmil, clam-sb, clam-mb, dsmil, transmil, mambamil, hila]
folds: 10
epochs: 200
patience: 30
select: score
tasks:
  metastasis: {target: metastasis, by: [cancer_type]}
