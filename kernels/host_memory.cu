// Translates the address of registered host memory, which can differ on the device.
#include "entry.h"

HS_EXPORT int device_address(void* host, void** device) {
  return hisparse::device_address(host, device);
}
