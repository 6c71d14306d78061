# Your own questions, from the file that the option `questions` names.
include: ../_probe_yaml
task: kprobex_qa
probe: qa
metadata: {version: 1}
