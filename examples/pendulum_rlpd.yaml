# RLPD: SAC on half offline and half online data, with ten layer-normed critics and several updates a step.
# The offline half here is the store of pendulum_sac.yaml; any offline file can take its place.
algorithm: sac
env: Pendulum-v1
steps: 3000
input: {runs/pendulum_sac: 0.5, sampler: 0.5}

critic_layer_norm: true
num_critics: 10
num_target_critics: 2
train_batch_size: 256
training_intensity: 1024  # four critic updates a step,
policy_delay: 4           # and one of the policy
num_steps_sampled_before_learning_starts: 100

evaluation_interval: 1
min_sample_timesteps_per_iteration: 500
