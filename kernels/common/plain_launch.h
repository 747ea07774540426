// Users' kernels are launched with <<<>>>, which returns no status.
#pragma once

namespace kernrt {

// Throws if such a launch has failed on this thread, in this library.
void check_plain_launches();

}  // namespace kernrt
