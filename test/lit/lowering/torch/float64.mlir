// RUN: scaledmm-opt %s --legalise --target vulkan --verify-diagnostics

func.func @main(%x: !torch.vtensor<[4],f64>) -> !torch.vtensor<[4],f64> {
  // expected-error @+1 {{this target has no float64}}
  %0 = torch.aten.neg %x : !torch.vtensor<[4],f64> -> !torch.vtensor<[4],f64>
  return %0 : !torch.vtensor<[4],f64>
}
