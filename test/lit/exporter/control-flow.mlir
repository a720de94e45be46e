// RUN: scaledmm-opt %s --convert-control-flow --convert-torch-ops | FileCheck %s --check-prefix CONVERTED
// RUN: scaledmm-opt %s --convert-control-flow --convert-torch-ops --isolate-regions | FileCheck %s --check-prefix ISOLATED
// RUN: scaledmm-opt %s --align-loops | FileCheck %s --check-prefix ALIGNED

// CONVERTED: tosa.while_loop (%{{[a-z0-9]+}} = %{{[a-z0-9_]+}}, %{{[a-z0-9]+}} = %{{[a-z0-9_]+}}) :
// CONVERTED: tosa.mul %{{.*}}, %arg1
// CONVERTED-NOT: torch.prim.Loop

// The factor comes from outside the loop, so the loop must carry it.
// ISOLATED: tosa.while_loop ({{.*}} = %arg1
// ISOLATED-NOT: tosa.mul %{{.*}}, %arg1,

// ALIGNED: scf.while
// ALIGNED-NOT: torch.prim.Loop
!x = !torch.vtensor<[1],f32>
!truth = !torch.vtensor<[1],i1>
func.func @main(%x: !x, %factor: !x, %start: !truth) -> !x {
  %most = torch.constant.int 9223372036854775807
  %first = torch.aten.Bool.Tensor %start : !truth -> !torch.bool
  %0 = torch.prim.Loop %most, %first, init(%x) {
  ^bb0(%i: !torch.int, %carried: !x):
    %next = torch.aten.mul.Tensor %carried, %factor : !x, !x -> !x
    %is_less = torch.aten.lt.Tensor %next, %x : !x, !x -> !truth
    %again = torch.aten.Bool.Tensor %is_less : !truth -> !torch.bool
    torch.prim.Loop.condition %again, iter(%next : !x)
  } : (!torch.int, !torch.bool, !x) -> !x
  return %0 : !x
}
