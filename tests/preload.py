"""What the fork server imports once, so that no rank has to."""

import pytest  # noqa: F401
import torch
import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.optim
import torch.distributed.tensor.parallel  # noqa: F401

from shardkeep import *  # noqa: F403
