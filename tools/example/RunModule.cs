// Runs a module from C# through P/Invoke, on a float input of ones, and prints the sum of its output.
//
//   kiln compile model.onnx -o model.dll    # or libmodel.so, on Linux
//   mcs -unsafe RunModule.cs && mono RunModule.exe 1 3 224 224
//
// The structs follow kiln/module.h, up to the last field that is used here.
using System;
using System.Linq;
using System.Runtime.InteropServices;

[StructLayout(LayoutKind.Sequential)]
unsafe struct DLTensor {
  public float* Data;
  public int DeviceType, DeviceId, Rank;
  public byte TypeCode, Bits;
  public ushort Lanes;
  public long* Shape, Strides;
  public ulong ByteOffset;
}

[StructLayout(LayoutKind.Sequential)]
struct KilnApi {
  public uint Size;
  public IntPtr Metadata, PortCount, DescribePort, DescribeDim, OperationCount;
  public IntPtr Create, Destroy, LastError, SetShapes, OutputShape, Run;
}

// A context of a model with one float input and one float output. It serves one thread at a time.
sealed unsafe class Model : IDisposable {
  const uint AbiVersion = 1;
  const int Cpu = 1, Float = 2;

  [DllImport("model")]
  static extern KilnApi* kiln_module_api(uint abiVersion);

  delegate int CreateFunction(IntPtr options, out IntPtr context);
  delegate void DestroyFunction(IntPtr context);
  delegate byte* LastErrorFunction(IntPtr context);
  delegate int RunFunction(IntPtr context, DLTensor* inputs, DLTensor* outputs, IntPtr options);

  readonly KilnApi api = *kiln_module_api(AbiVersion);
  IntPtr context;

  public Model() {
    if (Function<CreateFunction>(api.Create)(IntPtr.Zero, out context) == 0) return;
    Exception error = LastError();
    Dispose();
    throw error;
  }

  public float[] Run(float[] input, long[] shape) {
    if (input.Length != Count(shape)) throw new ArgumentException("the shape does not fit the input");
    // An output with no data becomes a view of the context's memory, which lasts until the next run.
    var y = new DLTensor();
    fixed (float* data = input)
    fixed (long* sizes = shape) {
      var x = new DLTensor {
        Data = data, DeviceType = Cpu, Rank = shape.Length, TypeCode = Float, Bits = 32, Lanes = 1, Shape = sizes
      };
      if (Function<RunFunction>(api.Run)(context, &x, &y, IntPtr.Zero) != 0) throw LastError();
    }
    var outputShape = new long[y.Rank];
    for (int axis = 0; axis < y.Rank; ++axis) outputShape[axis] = y.Shape[axis];
    var output = new float[Count(outputShape)];
    Marshal.Copy((IntPtr)y.Data, output, 0, output.Length);
    return output;
  }

  public void Dispose() {
    if (context != IntPtr.Zero) Function<DestroyFunction>(api.Destroy)(context);
    context = IntPtr.Zero;
  }

  public static long Count(long[] shape) => shape.Aggregate(1L, (count, size) => count * size);

  static T Function<T>(IntPtr address) => Marshal.GetDelegateForFunctionPointer<T>(address);

  Exception LastError() {
    byte* message = Function<LastErrorFunction>(api.LastError)(context);
    int length = 0;
    while (message[length] != 0) ++length;
    return new InvalidOperationException(System.Text.Encoding.UTF8.GetString(message, length));
  }
}

static class Program {
  // The arguments are the input's sizes.
  static int Main(string[] arguments) {
    long[] shape = arguments.Select(long.Parse).ToArray();
    try {
      using (var model = new Model()) {
        float[] output = model.Run(Enumerable.Repeat(1f, (int)Model.Count(shape)).ToArray(), shape);
        Console.WriteLine(FormattableString.Invariant($"{output.Sum(value => (double)value)}"));
      }
      return 0;
    } catch (InvalidOperationException error) {
      Console.Error.WriteLine("error: " + error.Message);
      return 1;
    }
  }
}
