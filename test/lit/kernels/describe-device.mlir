// RUN: scaledmm-opt %s --describe-device --target h100 | FileCheck %s
// RUN: scaledmm-opt %s --describe-device --target mi300x | FileCheck %s --check-prefix KNOWN

// CHECK: hal.device.targets
// CHECK: arch = "sm_90"
// KNOWN-NOT: hal.device.targets
// KNOWN: func.func @main
func.func @main() {
  return
}
