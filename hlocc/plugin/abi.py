"""PJRT's C interface as data, at version 0.81: the order of its functions, and the layouts of their arguments.

Every function takes a pointer to one structure, which starts with its size and an extension, and returns an error or
null. The layouts here start after those two words, in the notation of `struct`.
"""

from enum import IntEnum

from hlocc.ir.dtypes import DTYPES

VERSION = (0, 81)
HEADER_BYTES = 16


def _named(owner: str, names: str) -> list[str]:
    return [f"{owner}_{name}" for name in names.split()]


FUNCTIONS = [
    *_named("Error", "Destroy Message GetCode"),
    *_named("Plugin", "Initialize Attributes"),
    *_named("Event", "Destroy IsReady Error Await OnReady"),
    *_named("Client", "Create Destroy PlatformName ProcessIndex PlatformVersion Devices AddressableDevices"),
    *_named("Client", "LookupDevice LookupAddressableDevice AddressableMemories Compile DefaultDeviceAssignment"),
    "Client_BufferFromHostBuffer",
    *_named("DeviceDescription", "Id ProcessIndex Attributes Kind DebugString ToString"),
    *_named("Device", "GetDescription IsAddressable LocalHardwareId AddressableMemories DefaultMemory MemoryStats"),
    *_named("Memory", "Id Kind DebugString ToString AddressableByDevices"),
    *_named("Executable", "Destroy Name NumReplicas NumPartitions NumOutputs SizeOfGeneratedCodeInBytes"),
    *_named("Executable", "GetCostAnalysis OutputMemoryKinds OptimizedProgram Serialize"),
    *_named("LoadedExecutable", "Destroy GetExecutable AddressableDevices Delete IsDeleted Execute"),
    *["Executable_DeserializeAndLoad", "LoadedExecutable_Fingerprint"],
    *_named("Buffer", "Destroy ElementType Dimensions UnpaddedDimensions DynamicDimensionIndices GetMemoryLayout"),
    *_named("Buffer", "OnDeviceSizeInBytes Device Memory Delete IsDeleted CopyToDevice ToHostBuffer IsOnCpu"),
    *_named("Buffer", "ReadyEvent UnsafePointer IncreaseExternalReferenceCount DecreaseExternalReferenceCount"),
    "Buffer_OpaqueDeviceMemoryDataPointer",
    *_named("CopyToDeviceStream", "Destroy AddChunk TotalBytes GranuleSize CurrentBytes"),
    *_named("TopologyDescription", "Create Destroy PlatformName PlatformVersion GetDeviceDescriptions Serialize"),
    *["TopologyDescription_Attributes", "Compile", "Executable_OutputElementTypes", "Executable_OutputDimensions"],
    *["Buffer_CopyToMemory", "Client_CreateViewOfDeviceBuffer", "Executable_Fingerprint", "Client_TopologyDescription"],
    *["Executable_GetCompiledMemoryStats", "Memory_Kind_Id", "ExecuteContext_Create", "ExecuteContext_Destroy"],
    *["Buffer_CopyRawToHost", *_named("AsyncHostToDeviceTransferManager", "Destroy TransferData")],
    "Client_CreateBuffersForAsyncHostToDevice",
    *_named(
        "AsyncHostToDeviceTransferManager", "RetrieveBuffer Device BufferCount BufferSize SetBufferError AddMetadata"
    ),
    *_named("Client", "DmaMap DmaUnmap CreateUninitializedBuffer UpdateGlobalProcessInfo"),
    *["TopologyDescription_Deserialize", "Client_CreateAliasBuffer", "Client_FulfillAliasBuffer"],
    "LoadedExecutable_GetDeviceAssignment",
]

SPAN = "PN"  # An address and a count.

# Questions about a handle whose answers never change: by kind of handle, the layout that follows the handle.
GETTERS = {
    "error": {"Error_Message": SPAN, "Error_GetCode": "i"},
    "client": {
        **dict.fromkeys(_named("Client", "PlatformName PlatformVersion Devices AddressableDevices"), SPAN),
        **dict.fromkeys(_named("TopologyDescription", "PlatformName PlatformVersion Attributes"), SPAN),
        **dict.fromkeys(["TopologyDescription_GetDeviceDescriptions", "Client_AddressableMemories"], SPAN),
        "Client_ProcessIndex": "i",
    },
    "device": {  # It is its own description, and its own one memory.
        **dict.fromkeys([*_named("DeviceDescription", "Id ProcessIndex"), "Device_LocalHardwareId"], "i"),
        **dict.fromkeys(_named("DeviceDescription", "Attributes Kind DebugString ToString"), SPAN),
        **dict.fromkeys(_named("Memory", "Kind DebugString ToString AddressableByDevices"), SPAN),
        **dict.fromkeys(_named("Memory", "Id Kind_Id"), "i"),
        "Device_AddressableMemories": SPAN,
        "Device_IsAddressable": "?",
    },
    "program": {  # It is both the executable and the loaded one.
        **dict.fromkeys(_named("Executable", "NumReplicas NumPartitions NumOutputs SizeOfGeneratedCodeInBytes"), "N"),
        **dict.fromkeys(_named("Executable", "Name Fingerprint OutputElementTypes"), SPAN),
        **dict.fromkeys(_named("LoadedExecutable", "AddressableDevices Fingerprint"), SPAN),
        **dict.fromkeys(_named("Executable", "OutputMemoryKinds OutputDimensions"), "NPP"),
        "Executable_GetCompiledMemoryStats": "11q",
        "LoadedExecutable_GetDeviceAssignment": "PNPP",
    },
    "buffer": {
        **dict.fromkeys(_named("Buffer", "Dimensions UnpaddedDimensions DynamicDimensionIndices"), SPAN),
        **dict.fromkeys(_named("Buffer", "Device Memory OnDeviceSizeInBytes"), "P"),
        "Buffer_ElementType": "i",
        "Buffer_IsOnCpu": "?",
    },
}
# These answer with the handle that they are given. A buffer is its own event.
RETAINERS = [
    *["Client_TopologyDescription", "Device_GetDescription", "Device_DefaultMemory"],
    *["LoadedExecutable_GetExecutable", "Buffer_ReadyEvent"],
]
RELEASERS = [f"{owner}_Destroy" for owner in ("Error", "Event", "Executable", "LoadedExecutable", "Buffer")]
NOTHING_TO_DO = ["Plugin_Initialize", "Client_Destroy"]

_TYPE_NAMES = """invalid pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 bf16 c64 c128 f8e5m2 f8e4m3fn f8e4m3b11fnuz
    f8e5m2fnuz f8e4m3fnuz s4 u4 token s2 u2 f8e4m3 f8e3m4 f8e8m0fnu f4e2m1fn s1 u1 f6e2m3fn f6e3m2fn"""
TYPES = {number: DTYPES[name] for number, name in enumerate(_TYPE_NAMES.split()) if name in DTYPES}
TYPE_NUMBERS = {dtype: number for number, dtype in TYPES.items()}


class Code(IntEnum):
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
