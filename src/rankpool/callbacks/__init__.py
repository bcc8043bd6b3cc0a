"""Lightning callbacks: the two-phase schedule, and the record of what pooling learns."""

from rankpool.callbacks.finetune import PretrainThenFinetune
from rankpool.callbacks.trajectories import WeightTrajectories
