// Prints what a URL holds, with the JDK's default trust.

import java.net.URI;

class Fetch {
    public static void main(String[] arguments) throws Exception {
        URI.create(arguments[0]).toURL().openStream().transferTo(System.out);
    }
}
