# The protocol of PulmoFoundation: Virchow2 adapted to lung, beside UNI, Virchow2, CHIEF and GigaPath, on 70/10/20 splits.
# Unlike the paper, thresholds and survival bins never see test rows. The tasks are a sample of the paper's.
# The tables need slide_id, patient_id, specimen, malignancy, subtype, months and died.
out: s3://lab/pulmofoundation
cohorts:
  development: {slides: s3://lab/lung/slides, labels: s3://lab/lung/labels.csv}
  hospital_b: {slides: s3://lab/lung-b/slides, labels: s3://lab/lung-b/labels.csv, tasks: [subtype, survival]}
# To use the released encoder, replace this with `pulmofoundation` among the encoders.
pretrain: {slides: s3://lab/lung-archive, encoder: virchow2, steps: 687500, batch: 384, workers: 8}
encoders: [uni, virchow2, ctranspath, prov-gigapath]
aggregators: [abmil, chief, gigapath]
# On the head node: CHIEF_pretraining.pth, slide_encoder.pth and ctranspath/CHIEF_CTransPath.pth.
weights: /data/weights
tiling: paper
holdout: 0.2
epochs: 25
patience: 10
select: score
tasks:
  biopsy: {target: malignancy, where: [specimen=biopsy], ppv: 0.99}
  frozen: {target: malignancy, where: [specimen=frozen], ppv: 0.99}
  subtype: {target: subtype, where: [specimen=resection]}
  survival: {time: months, event: died, where: [specimen=resection], epochs: 20}
