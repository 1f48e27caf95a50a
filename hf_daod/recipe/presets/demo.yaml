# The demo: a detector of 0.7 M parameters on 800 scenes of each weather, at 100 steps an epoch.
evaluate_every: 0
teacher: {second_opinion: none}  # the demo needs no network
schedule: {epochs: 4}
source_schedule: &source {epochs: 15, learning_rate: 0.001, drop_at: 0.85, dropout: 0}
mae_schedule: {epochs: 2}
source_view: {crops: false}
by_recipe:
  source_only:
    backbone: test_resnet
    detector: {pretrained: false, width: 64, feedforward: 128, heads: 4, encoder_layers: 1, decoder_layers: 3, queries: 20}
    image_size: 96
    schedule: *source
