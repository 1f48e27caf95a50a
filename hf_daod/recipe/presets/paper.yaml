# The methods as published, on any data. Each benchmark's preset begins with this one.
all:
  select: last
  mirror: true
  schedule: {learning_rate: 0.0002}
  optimizer: {slow_factor: 0.1}
mean_teacher:
  teacher: &teacher {calibrate: false, tta: false, second_opinion: none, threshold: 0.3, nms: null, mosaic: 0}
dru:
  teacher: *teacher
  dru: {masked_view: true, historical_loss: true, dynamic: true}
mrt:
  source_schedule: {learning_rate: 0.0002}
  mae_schedule: {learning_rate: 0.0002}
  teacher: {<<: *teacher, nms: 0.7}
  retraining: {enabled: true}
  thresholds: {dynamic: true}
  discriminators: {backbone: 0.3, encoder: 1.0, decoder: 1.0}
  mae: {enabled: true, stage: true}
