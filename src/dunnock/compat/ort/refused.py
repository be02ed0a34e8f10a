"""The names of ONNX Runtime that are refused, with what to do instead."""

from dunnock.compat.refusals import refusals

ONLY_THE_CPU = "use the CPU provider, or dunnock.load with backends=['opencl', 'cpu']"
DENSE = "give a dense array"
ADAPTERS = "load adapters with dunnock.train, and save the merged model"
WITHOUT_EXEC = "run this step with ONNX Runtime itself, outside `dunnock exec`"
_COMPILED = "compile ahead with `dunnock compile`"

AT_THE_TOP = refusals(
    {
        "AdapterFormat LoraAdapter": ADAPTERS,
        "ModelCompiler OrtEpContextData OrtEpContextDataBuffer OrtExternalInitializerInfo": _COMPILED,
        "ModelPackage ModelPackageComponentContext ModelPackageContext ModelPackageOptions": "open the ONNX file",
        "OrtEpAssignedNode OrtEpAssignedSubgraph": "see the placement with `dunnock inspect`",
        "OrtEpDevice OrtHardwareDevice OrtSyncStream register_execution_provider_library": ONLY_THE_CPU,
        "unregister_execution_provider_library": ONLY_THE_CPU,
        "SparseTensor": DENSE,
        "set_seed": "give the model's random operators their `seed` attribute",
    }
)

IN_CAPI = refusals(
    {
        "ArenaExtendStrategy SessionObjectInitializer get_session_initializer": "leave it out",
        "OrtCompiledModelCompatibility get_compatibility_info_from_model": _COMPILED,
        "get_compatibility_info_from_model_bytes get_model_compatibility_for_ep_devices": _COMPILED,
        "OrtDeviceEpIncompatibilityReason get_hardware_device_ep_incompatibility_details": ONLY_THE_CPU,
        "get_hardware_devices get_registered_ep_kernel_defs pack_fp4_weights_for_cuda_moe_gemm": ONLY_THE_CPU,
        "OrtValueVector": "use a list of OrtValue, with run_with_ort_values",
        "SparseBlockSparseView SparseCooView SparseCsrView": DENSE,
        "get_all_operator_schema get_all_opkernel_def opkernel schemadef": "ask `dunnock check` about a model",
        "quantize_matmul_2bits quantize_matmul_4bits quantize_matmul_8bits quantize_matmul_bnb4": WITHOUT_EXEC,
        "quantize_qdq_matmul_2bits quantize_qdq_matmul_4bits": WITHOUT_EXEC,
    }
)
