package demo;

import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;

/**
 * Allocates a block of a size of its own by each kind of call, and prints "trace SIZE FRAME..." with
 * what getStackTrace gave on the same line. Each call is first made often enough to be compiled.
 */
public class Frames {
  static final int LARGE = 1 << 20, WARM_UP = 400;
  static final List<Object> kept = new ArrayList<>();
  static StackTraceElement[] trace;

  static void take(int size) {
    trace = new Throwable().getStackTrace(); kept.add(ByteBuffer.allocateDirect(size));
  }

  static void inner(int size) { take(size); }

  static void outer(int size) {
    int sum = 0;
    for (int i = 0; i < 3; i++) sum += i;
    // A step of eight lines or more has a longer form in the line table.
    //
    //
    //
    //
    //
    //
    //
    inner(size + sum - 3);
  }

  static synchronized void recurse(int depth, int size) {
    if (depth == 0) take(size);
    else recurse(depth - 1, size);
  }

  static void größe𝒳(long a, long b, long c, long d, long e, long f, long g, int size) { take(size); }

  /** Calls inner through JNI. */
  static native void callBack(int size);

  static native void mallocInC(int size);

  static class Shape {
    void draw(int size) { take(size); }
  }

  static class Circle extends Shape {
    @Override void draw(int size) {}
  }

  static Shape shape = new Shape();

  /** Its compiled code assumes that Shape has no subclass, and becomes invalid while it is on the stack. */
  static void deoptimized(int size) throws Exception {
    shape.draw(8);
    Frames.class.getDeclaredMethod("loadCircle", int.class).invoke(null, size);
  }

  static void loadCircle(int size) throws Exception {
    if (size >= LARGE) Class.forName("demo.Frames$Circle");
    take(size);
  }

  /** Is compiled while it runs. */
  static void loop(int size) {
    for (int i = size < LARGE ? 0 : 5 * WARM_UP; i >= 0; i--) inner(i == 0 ? size : 8);
  }

  interface Call {
    void make(int size) throws Throwable;
  }

  static int nextSize = LARGE;

  static void check(Call call) throws Throwable {
    for (int i = 0; i < WARM_UP; i++) call.make(8);
    call.make(nextSize += 64);
    print();
  }

  static void print() throws Exception {
    StringBuilder line = new StringBuilder("trace ").append(nextSize);
    for (StackTraceElement e : trace) {
      line.append(' ').append(e.getClassName()).append('.').append(e.getMethodName());
      line.append('@').append(e.getFileName()).append(':').append(Math.max(e.getLineNumber(), 0));
    }
    System.out.write(line.append('\n').toString().getBytes(java.nio.charset.StandardCharsets.UTF_8));
  }

  public static void main(String[] args) throws Throwable {
    System.load(args[0]);
    System.out.println("ready");
    System.in.read();

    outer(nextSize += 64);
    print();
    check(Frames::outer);
    check(size -> recurse(20, size));
    check(size -> größe𝒳(1, 2, 3, 4, 5, 6, 7, size));
    check(Frames::callBack);
    check(size -> { trace = new Throwable().getStackTrace(); mallocInC(size); });
    check(size -> List.of(size).forEach(Frames::inner));
    MethodHandle handle = MethodHandles.lookup().findStatic(Frames.class, "inner", MethodType.methodType(void.class, int.class));
    check(size -> { handle.invokeExact(size); });
    check(Frames::deoptimized);
    check(Frames::loop);
    Thread thread = new Thread(() -> inner(nextSize += 64));
    thread.start();
    thread.join();
    print();

    System.out.println("done");
    System.in.read();
  }
}
