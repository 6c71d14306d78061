# CounterFact under FT+L: fine-tuning the first layer's MLP output projection inside a small ball.
include: ../_probe_yaml
task: kprobex_counterfact_ft_l
probe: counterfact_ft_l
metadata: {version: 1}
