# The methods as published, on any data. Each benchmark's preset begins with this one.
all:
  select: last
mean_teacher:
  teacher: &teacher {calibrate: false, looks: whole, horizon: 0.166667}
dru:
  teacher: *teacher
  dru: {masked_view: true}
mrt:
  teacher: {<<: *teacher, class_only: true}
