from . import functional as functional
from . import testing as testing
from .api import episodes as episodes
from .api import fit as fit
from .api import study as study
from .inference.run import load_run as load_run
from .pooling import AWPool as AWPool
from .pooling import AWPool1d as AWPool1d
from .pooling import AWPool2d as AWPool2d
from .pooling import AWPool3d as AWPool3d
from .pooling import GlobalAWPool2d as GlobalAWPool2d
from .pooling import ImportancePool2d as ImportancePool2d
from .pooling import create_pool as create_pool
from .pooling import importance_pool2d as importance_pool2d
from .pooling import learned_values as learned_values
from .pooling import list_pools as list_pools
from .pooling import named_pools as named_pools
from .pooling import parameter_groups as parameter_groups
from .pooling import register_pool as register_pool
from .pooling import share_weights as share_weights
from .pooling import swap_pooling as swap_pooling
from .studies.results import load_study as load_study

__version__: str
