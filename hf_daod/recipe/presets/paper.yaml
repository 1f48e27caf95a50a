# The methods exactly as published, on any data. Each benchmark's preset begins with this one.
# In every preset, a recipe takes the options that it has, and then its own section of `by_recipe`.
select: last
mirror: true
schedule: &rate {learning_rate: 0.0002}
source_schedule: *rate
mae_schedule: *rate
optimizer: {slow_factor: 0.1, least_slow_rate: 0}
teacher: {calibrate: false, tta: false, second_opinion: none, anchor: 0, threshold: 0.3, nms: null, mosaic: 0}
dru: {masked_view: true, historical_loss: true, dynamic: true}
thresholds: {dynamic: true}
discriminators: {backbone: 0.3, encoder: 1.0, decoder: 1.0}
mae: {enabled: true, stage: true}
by_recipe:
  mrt:
    teacher: {nms: 0.7}
    retraining: {enabled: true}
