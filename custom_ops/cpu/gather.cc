#include "rules/abi.h"

FDA_EXPORT const char* fda_gather(const fda::GatherArgs*) { return "the CPU kernels lack gather"; }
