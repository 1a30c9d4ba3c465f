#include "rules/abi.h"

FDA_EXPORT const char* fda_quantise(const fda::QuantiseArgs*) { return "the CPU kernels lack quantise"; }
