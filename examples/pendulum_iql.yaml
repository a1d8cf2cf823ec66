# IQL from recorded steps alone; the environment only evaluates. For behaviour cloning, add: algorithm=bc
# The data here is the store of pendulum_sac.yaml. For a file that RLlib wrote, add:
#   input=FILE actions_in_input_normalized=true
algorithm: iql
env: Pendulum-v1
input: runs/pendulum_sac
steps: 15000  # updates, since nothing is collected

lr: 1e-3
train_batch_size: 256
model: {fcnet_hiddens: [128, 128]}

evaluation_interval: 5
