"""Each public function that is just an operator, for the package's own modules to import."""

from keyrail._runtime.exports import FUNCTIONS

globals().update(FUNCTIONS)
