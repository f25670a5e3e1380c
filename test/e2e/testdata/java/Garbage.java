/** Keeps nothing: renderPage only makes garbage. */
public class Garbage {
  static Object page;

  static void renderPage() { page = new byte[200000]; }

  public static void main(String[] args) throws Exception {
    System.out.println("ready");
    System.in.read();
    for (int i = 0; i < 1000; i++) renderPage();
    System.out.println("done");
    System.in.read();
  }
}
