package demo;

import java.nio.ByteBuffer;

/** Allocates 1 MiB at each of two checkpoints, in a method that is hot, and ends at once. */
public class Repeat {
  static Object kept;

  static void take(int size) { kept = ByteBuffer.allocateDirect(size); }

  public static void main(String[] args) throws Exception {
    for (int i = 0; i < 400; i++) take(8);
    System.out.println("ready");
    for (int i = 0; i < 2; i++) {
      System.in.read();
      take(1 << 20);
      System.out.println("allocated");
    }
  }
}
