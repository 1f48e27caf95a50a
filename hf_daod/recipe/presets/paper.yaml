# The methods as published, on any data. Each benchmark's preset begins with this one.
all:
  select: last
mean_teacher:
  teacher: &teacher {calibrate: false, looks: whole, threshold: 0.3}
dru:
  teacher: *teacher
  dru: {masked_view: true, teacher_interval: null}
mrt:
  teacher: *teacher
  discriminators: {backbone: 0.3, encoder: 1.0, decoder: 1.0}
