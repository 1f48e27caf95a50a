# Sim10k to Cityscapes, as in both papers.
batch_size: 8
image_size: 800
max_image_size: 1333
class_map: {motorbike: motorcycle}
score_classes: [car]
target_options: {fog: 0}
val_options: {fog: 0}
source_view: {largest_side: 672}
source_schedule: {epochs: 50, drop_at: 0.8}
mae_schedule: {epochs: 40, drop_at: 0.5}
schedule: {epochs: 30}
teacher: {alpha: 0.999, class_only: false}
dru: {mask_block: 64}
mae: {until: 0.5}
retraining: {period: 0.5}
thresholds: {gain: 0.5, ceiling: 0.5}
by_recipe:
  source_only:
    classes: &classes [car, motorcycle, person]
    schedule: {epochs: 25, drop_at: 0.8}
  dru:
    schedule: {epochs: 35}
  mrt:
    classes: *classes
    schedule: {epochs: 20}
    teacher: {alpha: 0.9996}
