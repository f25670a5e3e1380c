package demo;

/** Touches pages of the Java heap from Java code. */
public class Touch {
  static Object[] list;

  static void link() { list = new Object[] {list, new byte[100]}; }

  public static void main(String[] args) throws Exception {
    System.out.println("ready");
    System.in.read();
    for (int i = 0; i < 500_000; i++) link();
    System.out.println("done");
    System.in.read();
  }
}
