from .collection import *
from .create import *
from .entry import *
from .graph import *
from .ids import *
from .store import *
from .table import *
from .training import *
