# The one key that the second release added.
slots:
  max_time: 30m
