# Cityscapes to BDD100k in daytime, as in both papers.
batch_size: 8
image_size: 800
max_image_size: 1333
class_map: {pedestrian: person, motor: motorcycle, bike: bicycle}  # for BDD100k converted to COCO
score_classes: [person, rider, car, truck, bus, motorcycle, bicycle]
source_options: {fog: 0}
target_options: {filter: timeofday=daytime}
val_options: {filter: timeofday=daytime}
source_view: {largest_side: 672}
source_schedule: {epochs: 80, drop_at: 0.75}
mae_schedule: {epochs: 20, drop_at: null, learning_rate: 2.0e-5}
schedule: {epochs: 5}
teacher: {alpha: 0.9996, class_only: false}
dru: {mask_block: 64}
mae: {until: 0.25}
retraining: {period: 0.5}
thresholds: {gain: 0.9, ceiling: 0.6}
by_recipe:
  source_only:
    classes: &classes [person, rider, car, truck, bus, train, motorcycle, bicycle]
    schedule: {epochs: 80, drop_at: 0.75}
  mrt:
    classes: *classes
    schedule: {epochs: 20, learning_rate: 2.0e-5}
