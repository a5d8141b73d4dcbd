# The config of dsw-agent. Every key is optional, and is shown with its default: to change one,
# remove its `#`. Then run `dsw-agent reload`. A change to socket, socket_group, state_dir,
# metrics.listen or amperf.path needs a restart instead: run `dsw-agent install`.
#
# A duration is seconds, or text such as 0.5s, 90s, 10m, 1h30m or 7d.
# A relative path starts at this file's folder.

# Where clients connect. For users other than root, the default is in $XDG_RUNTIME_DIR/dsw-agent,
# or else in the state folder. Clients find any other place through $DSW_AGENT_SOCKET.
#socket: /run/dsw-agent/agent.sock

# The group, by name or number, whose members may take slots and so pause monitoring.
#socket_group: null

# Holds the ledger of gaps and slots. It must be on a local disk, not on OSS, NAS or CPFS.
# For users other than root, the default is ~/.local/state/dsw-agent.
#state_dir: /var/lib/dsw-agent

# How long the ledger keeps a gap or a slot. Give the unit: d is days.
#retention: 90d

metrics:
  # Where /metrics is served, with no password. `:9839` is every interface; null turns it off.
  #listen: 127.0.0.1:9839

amperf:
  # If you set it and there is no such program, slots that need a pause are refused.
  #path: /run/amperf/bin/amperfd

  # auto pauses unless every GPU is Hopper, or `path` is not set and has no amperfd.
  # always pauses on any GPU, and refuses slots without an amperfd. never only keeps the queue.
  #pause: auto

  # The longest pause to ask for, in whole seconds. AMPerf allows no more than 600.
  #max_pause: 600s

  # How long AMPerf needs between a resume and the next pause.
  #cooldown: 60s

  # How long one call to amperfd may take.
  #call_timeout: 10s

  # How often to look for someone else's pause.
  #poll: 15s

  # The most time without monitoring in any hour, such as 15m. Requests wait until they fit.
  #max_gap_per_hour: null

slots:
  # The time between "stop now" and the moment at which the holder must have released its slot.
  #margin: 10s

  # A segment of `dsw-agent profile` that makes someone wait ends this long after it began.
  #fair_share: 2m

  # A holder that is still there this long after "stop now" loses its slot.
  #evict_after: 60s

  # The longest slot and the longest linger, such as 30m. It also applies where no pause is needed.
  #max_time: null
