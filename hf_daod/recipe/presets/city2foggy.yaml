# Cityscapes to Foggy Cityscapes, as in both papers.
batch_size: 8
image_size: 800
max_image_size: 1333
score_classes: &classes [person, rider, car, truck, bus, train, motorcycle, bicycle]
source_options: {fog: 0}
target_options: {fog: 0.02}
val_options: {fog: 0.02}
source_view: {largest_side: 672}
source_schedule: {epochs: 50, drop_at: 0.8}
mae_schedule: {epochs: 40, drop_at: 0.75}
schedule: {epochs: 30}
teacher: {alpha: 0.999}
dru: {mask_block: 64}
mae: {until: 0.125}
retraining: {period: 0.5}
thresholds: {gain: 0.5, ceiling: 0.45}
by_recipe:
  source_only:
    classes: *classes
    schedule: {epochs: 80, drop_at: 0.75}
  mrt:
    classes: *classes
    schedule: {epochs: 80}
    teacher: {alpha: 0.9996, class_only: true}
