# Facts that change over the years, edited one after the other.
include: ../_probe_yaml
task: kprobe_templama
probe: templama
metadata: {version: 1}
