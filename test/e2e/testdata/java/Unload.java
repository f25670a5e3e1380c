package demo;

import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.function.IntConsumer;

/**
 * Loads classes that differ in their names alone, each after the last was unloaded, so that it takes
 * that one's memory. The class Plugin_N allocates N MiB.
 */
public class Unload extends ClassLoader {
  public static final List<Object> kept = new ArrayList<>();
  static IntConsumer plugin;

  static void replace(byte[] template, int n) throws Exception {
    plugin = null;
    System.gc();
    byte[] code = new String(template, StandardCharsets.ISO_8859_1).replace("Plugin_0", "Plugin_" + n).getBytes(StandardCharsets.ISO_8859_1);
    var constructor = new Unload().defineClass(null, code, 0, code.length).getDeclaredConstructor();
    constructor.setAccessible(true);
    plugin = (IntConsumer) constructor.newInstance();
    for (int i = 0; i < 400; i++) plugin.accept(8);
  }

  public static void main(String[] args) throws Exception {
    byte[] template = Unload.class.getResourceAsStream("Plugin_0.class").readAllBytes();
    System.out.println("ready");
    for (int n = 1; System.in.read() > 0; n++) {
      replace(template, n);
      System.out.println("loaded");
      System.in.read();
      plugin.accept(n << 20);
      System.out.println("allocated");
    }
  }
}

class Plugin_0 implements IntConsumer {
  public void accept(int size) { Unload.kept.add(ByteBuffer.allocateDirect(size)); }
}
